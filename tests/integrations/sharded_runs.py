"""The scenarios of `test_sharded`: FSDP1 and DeepSpeed in loops of our own, as one of two ranks."""

import contextlib
import functools
import os
from unittest import mock

import torch
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fastev
from fastev.watching.distributed import mailbox
from tests.integrations.twins import CLIP, EVERY, STEPS, Net, loss_of, optimizer_for, rows
from tests.watching.pairs import collectives, told
from tests.watching.planted import Block

SCENARIOS = {}
CPU = torch.device("cpu")


def scenario(name, function, **options):
    SCENARIOS[name] = functools.partial(function, **options)


def flattened(model, **options):
    policy = ModuleWrapPolicy([Block])
    return fsdp.FullyShardedDataParallel(model, device_id=CPU, auto_wrap_policy=policy, **options)


def fingerprint(tensors):
    return [one.detach().float().flatten().tolist() for one in tensors]


def watching(rank, writer, model, watches=(0, 1), **options):
    if rank not in watches:
        return contextlib.nullcontext()
    return fastev.watch(model, None if rank else writer, every=EVERY, **options)


def fsdp_by_hand(
    rank, writer, give="wrapper", fault=None, scale=1.0, steps=STEPS, watch=None, **options
):
    """`give` is what `watch` gets: the wrapper, the module inside it, or that before it is so."""
    net, watch = Net(fault), watch or {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(mailbox, "GRACE_SECONDS", 0.3 if "watches" in watch else 5)
        )
        if give == "early":
            watcher = stack.enter_context(watching(rank, writer, net, **watch))
        model = flattened(net, **options)
        optimizer = optimizer_for(model)
        scaler = ShardedGradScaler("cpu", scale, enabled=scale > 1)
        if give != "early":
            given = {"wrapper": model, "inner": net, "part": net.head}[give]
            watcher = stack.enter_context(watching(rank, writer, given, **watch))
        for step in range(steps):
            optimizer.zero_grad()
            for part in range(2):
                with contextlib.nullcontext() if part else model.no_sync():
                    scaler.scale(loss_of(model, net, step, rank, part) / 2).backward()
            scaler.unscale_(optimizer)
            model.clip_grad_norm_(CLIP)
            scaler.step(optimizer)
            scaler.update()
    return told(watcher.findings if watcher else ()), fingerprint(model.parameters())


for orig in (False, True):
    run, name = functools.partial(fsdp_by_hand, use_orig_params=orig), "fsdp" + "_orig" * orig
    scenario(name, run, watch={"updates": True})
    scenario(f"{name}_unwatched", run, watch={"watches": ()})
    scenario(f"{name}_outside", run, give="inner")
    scenario(f"{name}_backward_nan", run, fault="backward_nan")
scenario("fsdp_orig_grad_op", run, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP)
scenario("fsdp_no_shard", fsdp_by_hand, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD)
scenario("fsdp_orig_detached", run, fault="detached", steps=33)
scenario("fsdp_part", fsdp_by_hand, give="part", watch={"weights": lambda _, p: p.dim() == 2})
scenario("fsdp_scaled", fsdp_by_hand, scale=1024.0)
scenario("fsdp_early_merged", fsdp_by_hand, give="early", watch={"distributed": True})
scenario("fsdp_early", fsdp_by_hand, give="early")
scenario("fsdp_local", fsdp_by_hand, watch={"distributed": False})
scenario("fsdp_rank_0", fsdp_by_hand, watch={"watches": [0]})


@functools.cache
def deepspeed_on_cpus():
    """Without its shared-memory kernels, which take a compiler and half a minute."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Slowly, torch has it on any.
    return deepspeed


def configuration(stage, zero=None, **more):
    sizes = {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 20}
    return {
        "train_micro_batch_size_per_gpu": len(rows(0, 0, 0)),
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, **sizes, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **more,
    }


def deepspeed_by_hand(
    rank, writer, give="engine", fault=None, steps=STEPS, watch=None, backward=None, **options
):
    net, watch = Net(fault), watch or {}
    config = configuration(**options)
    engine, optimizer, *_ = deepspeed_on_cpus().initialize(
        model=net, optimizer=optimizer_for(net), config=config
    )
    if give == "inner":
        watch = {**watch, "optimizer": optimizer}
    with watching(rank, writer, net if give == "inner" else engine, **watch) as watcher:
        for step in range(steps):
            for part in range(2):
                (backward or engine.backward)(loss_of(engine, net, step, rank, part))
                if give == "by_hand" and part:
                    watcher.step()
                engine.step()
    weights = fingerprint(getattr(one, "ds_tensor", one) for one in net.parameters())
    engine.destroy()
    return told(watcher.findings if watcher else ()), weights


FLOAT16 = {"enabled": True, "initial_scale_power": 8}
for stage in range(4):
    run, name = functools.partial(deepspeed_by_hand, stage=stage), f"zero{stage}"
    scenario(name, run, watch={"updates": True})
    scenario(f"{name}_unwatched", run, watch={"watches": ()})
for stage in (2, 3):
    run, name = functools.partial(deepspeed_by_hand, stage=stage), f"zero{stage}"
    scenario(f"{name}_float16", run, fp16=FLOAT16, give="inner")
    scenario(f"{name}_offload", run, zero={"offload_optimizer": {"device": "cpu"}})
scenario("zero0_float16", deepspeed_by_hand, stage=0, fp16=FLOAT16, steps=1)
scenario("zero3_backward_nan", deepspeed_by_hand, stage=3, fault="backward_nan")
run = functools.partial(deepspeed_by_hand, stage=2)
scenario("zero2_nan", run, fault="nan")
scenario("zero2_overflow", run, fp16={**FLOAT16, "initial_scale_power": 30, "hysteresis": 1})
scenario("zero2_plain_backward", run, backward=torch.Tensor.backward)
scenario("zero2_by_hand", run, give="by_hand", watch={"optimizer": None})
scenario("zero2_autocast", run, torch_autocast={"enabled": True, "dtype": "float16"})
BFLOAT16 = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
scenario("zero1_bfloat16", deepspeed_by_hand, stage=1, **BFLOAT16)
scenario("zero2_bfloat16", run, **BFLOAT16)


def traffic(rank, writer, run):
    """The collectives with and without a watcher."""
    found = []
    for watches in ((), (0, 1)):
        with collectives() as used:
            run(rank, writer, steps=1, watch={"watches": watches, "optimizer": "auto"})
        found.append(used)
    return found


scenario("zero2_traffic", traffic, run=run)
