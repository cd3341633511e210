"""A Ray job that places ranks on declared NPUs, starts none of them, and prints where they are."""

import asyncio
import json
import os

import psutil
import ray

from reprise.artifacts.errors import EngineError
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.train import Parallel, Train
from reprise.engines.accelerators import find_accelerator
from reprise.engines.jobs.actors import RayRanks, own_place, reserved
from reprise.engines.trainers.base import TrainerSettings


class Holder:
    def look(self):
        place = own_place("npu")
        return place.node, place.devices, os.environ["ASCEND_RT_VISIBLE_DEVICES"]


def ordinal(rank):
    return rank._accelerator.ordinal_of(rank.place().devices[0])


def node_that_listens(port):
    (pid,) = {each.pid for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port}
    raylet = next(each for each in psutil.Process(pid).parents() if each.name() == "raylet")
    return next(flag for flag in raylet.cmdline() if flag.startswith("--node_id=")).partition("=")[2]


async def main():
    pool = Pool(accelerator="npu", device_type="new", timeout_seconds=120)
    settings = TrainerSettings(None, "npu", "bfloat16", Train(parallel=Parallel(data=2, tensor=2)), None, 1, 0, 120)
    variables = find_accelerator("npu").environment(busy_processes=1)
    with reserved(pool, [1], groups=[2, 2]) as options:
        # Backwards, so that the order in which they were placed cannot pass for the right one.
        ranks, holder = (
            RayRanks("trainer", settings, options[3::-1], variables),
            ray.remote(Holder).options(**options[4]),
        )
        await ranks.arrange()
        rendezvous = await ranks._actors[0].handle.host_rendezvous.remote()
        found = {
            "ranks": [(place.node, *place.devices) for place in ranks.places],
            "ordinals": ray.get([actor.handle.__ray_call__.remote(ordinal) for actor in ranks._actors]),
            "master": node_that_listens(rendezvous.port),
            "backend": rendezvous.backend,
            "replica": await holder.remote().look.remote(),
            "types": {node["NodeID"]: node["Labels"].get("ray.io/accelerator-type") for node in ray.nodes()},
        }
    try:
        with reserved(pool.model_copy(update={"timeout_seconds": 1}), [], groups=[4]):
            pass
    except EngineError as error:
        found["refusal"] = str(error)
    print(json.dumps(found))


if __name__ == "__main__":
    asyncio.run(main())
