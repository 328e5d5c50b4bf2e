"""Other systems' ways to move weights, on Gloo.

Nothing here imports weightcast, so their dumps are an independent check of its bytes.

`per_tensor` and `packed` are written from their projects' schedules, and gather to one rank where
those all-gather. `--schedule broadcast` is a pipelined chain, so it shows about what they could
reach over NCCL's ring. A packed buffer is 1/16 of the model, since 1 GiB would hold all of it.
"""
