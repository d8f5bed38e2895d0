"""Keeps a Ray head that has no room for ranks. Each line of input is an order, and is answered."""

import sys

from ray._raylet import GcsClientOptions, GlobalStateAccessor
from ray.cluster_utils import Cluster

SMALL = {"object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
# By default, Ray takes a killed node for alive for half a minute.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 5}


def dump(address, path):
    head = GlobalStateAccessor(GcsClientOptions.create(address, None, True, False))
    assert head.connect()
    tables = [head.get_actor_table(None, None), head.get_task_events(), head.get_job_table(), head.get_worker_table()]
    with open(path, "wb") as file:
        file.writelines(row for table in tables for row in table)
        file.write(repr(head.get_node_table()).encode())


cluster = Cluster()
cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=QUICK, **SMALL)
nodes = {}
print(cluster.address, flush=True)
for line in sys.stdin:
    verb, name = line.split()
    if verb == "add":
        nodes[name] = cluster.add_node(num_cpus=2, env_vars={"NODE": name}, **SMALL)
    elif verb == "dump":
        dump(cluster.address, name)
    else:
        cluster.remove_node(nodes.pop(name), allow_graceful=False)
    print("done", flush=True)
cluster.shutdown()
