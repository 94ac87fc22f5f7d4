"""Notices when part of the job runs where this supervisor cannot see it. Its silence here then proves nothing."""

from supervise.model.sample import Sample
from supervise.observe.process_table import Roster
from supervise.probe.launchers import program_of

# These hand the work to a daemon or another machine.
_REMOTE_CLIENTS = frozenset(("docker", "docker-compose", "nerdctl", "kubectl", "pdsh", "srun", "ssh"))


def out_of_reach(roster: Roster, sample: Sample, one_of_several: bool) -> str | None:
    """What is out of reach, and how to mend that."""
    if roster.cast.presumed and not any(map(roster.is_python, roster.ranks.values())):
        programs = (program_of(process.command) for process in roster.processes)
        if client := next((program for program in programs if program in _REMOTE_CLIENTS), None):
            return f"{client} runs the job elsewhere; put supervise after it, in front of the launcher"
    # Until they have met, the missing ranks may simply never have started.
    met = sample.step is not None or any(rank.collectives for rank in sample.ranks)
    joined = any(rank.joined for rank in sample.ranks)
    if met and joined and not one_of_several and len(sample.ranks) < (sample.world_size or 0):
        return (
            f"only {len(sample.ranks)} of the job's {sample.world_size} ranks are here;"
            " run supervise on each node with --nnodes, --node-rank and --coordinator"
        )
    return None
