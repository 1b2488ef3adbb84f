"""One of several hosts that import a released folder onto a mesh. Prints how many of its bytes this host read.

python importing_hosts.py FOLDER THE_SAME_WEIGHTS_TO_COMPARE_WITH
"""

import sys

import jax
import numpy as np

from k3jax.parallel.hosts import join_hosts
from k3jax.parallel.mesh import Degrees, make_mesh, partition_spec
from k3jax.pretrained import read_weights, stored_blueprint
from k3jax.storage import Folder
from k3jax.weight_sources import find_weights

join_hosts()
source, mesh = find_weights(sys.argv[1]), make_mesh(Degrees(fsdp=2, expert=2), jax.devices())
variables, lengths, start_read = stored_blueprint(source).variables, [], Folder.start_read


def read(folder, sharding_of):
    return read_weights(
        find_weights(folder),
        {name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding_of(v)) for name, v in variables.items()},
    )


def counted(folder, name, start, stop):
    if start > 8:  # not a header
        lengths.append(stop - start)
    return start_read(folder, name, start, stop)


whole = jax.device_get(read(sys.argv[2], lambda _: jax.sharding.SingleDeviceSharding(jax.local_devices()[0])))
Folder.start_read = counted
for name, array in read(sys.argv[1], lambda v: jax.NamedSharding(mesh, partition_spec(v, mesh.axis_sizes))).items():
    assert array.sharding.spec == partition_spec(variables[name], mesh.axis_sizes)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[name][shard.index], name)
print(sum(lengths))
