"""Stand-ins for the training actors of slime and miles, with what those do around an update.

The module takes the place of `backends.megatron_utils.actor`, whose updaters the plug-in replaces.
"""

import collections
import contextlib
import itertools
import pkgutil
import sys
from types import SimpleNamespace

import qwen
import torch.distributed as dist
from megatron.core import parallel_state
from memory_saver import torch_memory_saver

UpdateWeightFromTensor = UpdateWeightFromDistributed = None


class Groups:
    """A sleep destroys every process group, the default one too, and leaves a temporary one."""

    def __init__(self, args):
        self._args, self._store = args, dist.FileStore(args.store)
        self._generations, self._gloo = itertools.count(), None
        self.reload()

    def destroy(self):
        parallel_state.destroy_model_parallel()
        self._replace_world()
        self._gloo = None

    def reload(self):
        args = self._args
        self._replace_world()
        self._gloo = dist.new_group(backend="gloo")
        parallel_state.initialize_model_parallel(
            args.tp, args.pp, expert_model_parallel_size=args.ep
        )

    def gloo(self):
        assert self._gloo, "the process groups are destroyed"
        return self._gloo

    def _replace_world(self):
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        store = dist.PrefixStore(str(next(self._generations)), self._store)
        dist.init_process_group("gloo", store=store, rank=self._args.rank, world_size=2)


class Slime:
    package = "slime"
    all_gather_param = staticmethod(qwen.all_gather_param)

    def __init__(self, args, rollout_manager, randomise):
        self.args, self._manager, self._randomise = args, rollout_manager, randomise
        self._groups, self._copies = Groups(args), collections.defaultdict(dict)
        self._publish_modules()
        pkgutil.resolve_name(args.custom_megatron_init_path)(args)
        self.model = qwen.build(args)
        torch_memory_saver.manage(self.model)
        self._step(0)
        self.weight_updater = self._make_updater(
            args,
            self.model,
            weights_getter=lambda: self._copies["actor"],
            model_name="qwen3_5moeconfig",
            quantization_config=None,
        )
        self.weight_updater.weight_version = args.update_weight_start_version
        self._sleep()

    def train(self, seed):
        self._wake_up()
        self._step(seed)
        self._sleep()

    def export(self):
        """Gathers and converts the actor's tensors of this stage and this rank's experts."""
        self._wake_up()
        exported = {}
        for name, live in self._live():
            own = self._copies["actor"][name].clone()
            vars(own).update(vars(live))
            whole = qwen.all_gather_param(name, own)
            exported.update(qwen.convert_to_hf(self.args, "qwen3_5moeconfig", name, whole))
        self._sleep()
        return exported

    def update_weights(self):
        args = self.args
        reconnects = args.offload_train and args.use_critic and not args.colocate
        if reconnects:
            self._wake_up()
        elif args.offload_train:
            self._groups.reload()
        if self._manager.has_new_engines or reconnects or not self._is_fresh():
            details = {"engine_gpu_counts": [], "engine_gpu_offsets": []}
            self.weight_updater.connect_rollout_engines(self._manager.engines(), None, **details)
            self._manager.has_new_engines = False
        try:
            with torch_memory_saver.disable() if args.offload_train else contextlib.nullcontext():
                self.weight_updater.update_weights()
        finally:
            if reconnects:
                self._sleep()
            elif args.offload_train:
                self._groups.destroy()

    def _make_updater(self, *arguments, **options):
        if self.args.has_factory:
            return create_weight_updater(*arguments, **options)  # noqa: F821
        kind = UpdateWeightFromTensor if self.args.colocate else UpdateWeightFromDistributed
        return kind(*arguments, **options)

    def _is_fresh(self):
        return True

    def _live(self):
        return qwen.named_params_and_buffers(self.args, self.model)

    def _step(self, seed):
        """Leaves the actor in a host copy, and the reference model in the live modules."""
        self._randomise(self._live(), seed)
        for name, live in self._live():
            self._copies["actor"].setdefault(name, live.data.clone()).copy_(live.data)
        self._randomise(self._live(), 1000)

    def _sleep(self):
        if not self.args.offload_train:
            return
        if self.args.use_critic and hasattr(self.weight_updater, "disconnect_rollout_engines"):
            self.weight_updater.disconnect_rollout_engines()
        self._groups.destroy()
        torch_memory_saver.pause()

    def _wake_up(self):
        if self.args.offload_train:
            torch_memory_saver.resume()
            self._groups.reload()

    def _publish_modules(self):
        if self.args.has_factory:  # later releases choose the updater in another module
            del globals()["UpdateWeightFromTensor"], globals()["UpdateWeightFromDistributed"]
            globals()["create_weight_updater"] = None
        modules = {
            "backends.megatron_utils.actor": sys.modules[__name__],
            "backends.megatron_utils.megatron_to_hf": qwen,
            "backends.megatron_utils.update_weight.common": SimpleNamespace(
                named_params_and_buffers=qwen.named_params_and_buffers,
                all_gather_param=self.all_gather_param,
            ),
            "utils.distributed_utils": SimpleNamespace(get_gloo_group=self._groups.gloo),
        }
        sys.modules.update({f"{self.package}.{name}": it for name, it in modules.items()})


class Miles(Slime):
    package = "miles"

    @staticmethod
    def all_gather_param(args, name, tensor):
        return qwen.all_gather_param(name, tensor)

    def train(self, seed):
        super().train(seed)
        self.weight_updater.mark_engine_connection_stale()  # as after a change of its ranks

    def _make_updater(self, *arguments, **options):
        return super()._make_updater(*arguments, **options, is_lora=self.args.lora_rank > 0)

    def _is_fresh(self):
        return self.weight_updater.is_rollout_engines_fresh()

    def _step(self, seed):
        if self.args.colocate:
            super()._step(seed)
        else:  # without another model, it keeps no copy
            self._randomise(self._live(), seed)


def make_actor(args, rollout_manager, randomise):
    return {"slime": Slime, "miles": Miles}[args.framework](args, rollout_manager, randomise)
