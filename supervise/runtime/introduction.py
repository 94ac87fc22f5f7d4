"""The first lines: what supervise can see, and what it will do."""

from supervise.judge.clocks import dump_limit
from supervise.model.durations import format_duration
from supervise.runtime.parts import Parts, shown_path
from supervise.system.helpers import find_program


def introduce(parts: Parts) -> list[str]:
    options = parts.options
    senses = [
        "your own progress signal" if options.progress_regex or options.heartbeat_file else "steps",
        "no collectives (--no-probe)" if options.no_probe else "collectives",
        "CPU and I/O",
        "stacks" if find_program("py-spy") else "no stacks (py-spy is missing)",
    ]
    when = "once it cannot go on by itself"
    if options.timeout:
        when = f"after {format_duration(options.timeout)} without a sign of life"
    plan = (
        f"will dump stacks after {format_duration(dump_limit(options.policy))} without progress, and"
        f" {'stop the job' if options.policy.stop_on_hang else 'only report a hang'} {when}"
    )
    if options.max_restarts:
        plan += f"; up to {options.max_restarts} restart{'s' * (options.max_restarts > 1)}"
    seeing = f"watching {', '.join(senses)}; {parts.gpus.describe()}. Logs: {shown_path(parts.directory.path)}"
    return [seeing, f"{plan}.", *filter(None, [parts.resumer.describe()])]
