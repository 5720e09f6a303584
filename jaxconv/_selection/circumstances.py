"""What decides a choice, besides the convolution and the caller.

A sharded call is chosen for while XLA compiles, which is after JAX has looked into its persistent
cache. So its placeholder carries a digest of all this.
"""

import functools
import hashlib
import pathlib

from jaxconv._selection import cache, hosts
from jaxconv._selection.target import Target
from jaxconv._system import devices, settings


def circumstances(implementation: str, target: Target) -> object:
    """The same on every host, if the program may span them."""
    if target.across_hosts:
        return _sources(), sorted(hosts.shared_entries(implementation).items())
    kind = devices.kind_of(implementation)
    switches = settings.autotune(), settings.cpu_isa(), settings.tf32_is_off()
    return _sources(), kind, switches, sorted(cache.user_entries(implementation, kind).items())


@functools.cache
def _sources() -> str:
    package, digest = pathlib.Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".toml", ".json"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
