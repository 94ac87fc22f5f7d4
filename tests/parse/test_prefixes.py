import pytest

from supervise.model.evidence import ProcessRef
from supervise.parse.prefixes import read_prefix


@pytest.mark.parametrize(
    ("prefix", "who"),
    [
        ("[rank3]:", ProcessRef(3)),
        ("[rank3[]:", ProcessRef(3)),
        ("[default0]:[rank12]:", ProcessRef(12, 0)),
        ("[trainer22|6]:", ProcessRef(22, 6)),
        ("trainer/2 [1]:", ProcessRef(local_rank=1, task=2)),
        (" 7: ", ProcessRef(task=7)),
        ("192.0.2.18: ", ProcessRef(host="192.0.2.18")),
        ("[1,5]<stderr>:", ProcessRef(5)),
        ("Fri Sep 25 16:52:53 2020[4]<stderr>:", ProcessRef(4)),
        ("(WorkerDict pid=1230, ip=job-worker-0)", ProcessRef(pid=1230, host="job-worker-0")),
        ("(Worker_TP1 pid=9)", ProcessRef(group_rank=1, pid=9)),
        ("[2025-01-29 08:52:43 TP5]", ProcessRef(group_rank=5)),
        ("2024-01-14T17:41:37.636863045Z [RANK 1]", ProcessRef(1)),
        ("[2024-02-27T21:35:32.1Z] fa88a9df || [rank2]:", ProcessRef(2)),
        ("[job-worker-0]", ProcessRef(host="job-worker-0")),
        ("[1743]", ProcessRef()),
        ("> 18:11:06.680 1066.6s", ProcessRef()),
    ],
)
def test_each_prefix_says_what_it_knows(prefix, who):
    line = f"{prefix} ValueError: 3: no"
    found = read_prefix(line)
    assert (found.who, line[found.end :].strip()) == (who, "ValueError: 3: no")
