"""Where this supervisor runs, and its place among those of its job."""

from collections.abc import Mapping, Sequence

from supervise.config import Options
from supervise.platforms import kubernetes, launchers
from supervise.platforms.base import Platform
from supervise.platforms.placement import Hint, combine, environment_hint, fill_placeholders, to_topology


def detect(options: Options, command: Sequence[str], environ: Mapping[str, str]) -> Platform:
    launcher = launchers.find_launcher(command, environ)
    launchers.refuse_remote_launchers(launcher)
    allocation = None
    if any(name.startswith("SLURM_") for name in environ):  # here and below: a plain machine need not pay for it
        from supervise.platforms.slurm_environment import read_allocation

        allocation = read_allocation(environ)
    in_pod = kubernetes.in_pod(environ)

    if launchers.runs_alone(launcher) and not options.nnodes:
        hints = [Hint(1)]
    else:
        wrapped, inherited = launchers.launcher_hint(launcher, environ), environment_hint(environ)
        hints = [
            allocation.hint if allocation else Hint(),
            kubernetes.pod_hint(environ) if in_pod else Hint(),
            wrapped,
            # A launcher sets RANK and WORLD_SIZE anew, so what it inherits counts something else.
            Hint() if launcher.name and not in_pod else inherited,
        ]
    place = combine(options, hints)
    topology = to_topology(place, options)
    # Elsewhere the braces may be the job's own, as in python -c 'print(f"{node_rank}")'.
    if allocation or in_pod or launcher.name or options.nnodes:
        command = fill_placeholders(command, place)
    platform = Platform(topology, tuple(command), launchers.rendezvous_environment(launcher, place))

    if allocation:
        from supervise.platforms.slurm import Slurm

        return Slurm(platform, allocation, options, environ)
    return kubernetes.Kubernetes(platform, environ) if in_pod else platform
