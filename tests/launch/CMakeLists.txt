weightcast_add_pytest(launch.scripts test_scripts.py)
weightcast_add_pytest(launch.jobs test_jobs.py ENV ${mpi_settings})
weightcast_add_pytest(launch.test_gpu test_gpu_command.py PROPERTIES LABELS thorough)
weightcast_add_pytest(launch.cluster.hosts test_cluster.py PROPERTIES LABELS slow)

if(WEIGHTCAST_EXAMPLES)
  weightcast_add_rank_run(examples.train_and_serve train_and_serve 4 120 "*")
endif()
