from pathlib import Path

import pytest
import yaml

from supervise.config import OPTIONS, Options, load_options
from supervise.errors import SuperviseError
from supervise.model.durations import format_duration, parse_duration

ROOT = Path(__file__).parent.parent
CLEAN = 'timeout: 90s\nmax-restarts: 2\ncheckpoint-dir: out\nresume-arg: "--resume {checkpoint}"\n'


def from_file(tmp_path, content, flags=None, **environ):
    (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_options({"config": str(tmp_path / "job.yaml"), **(flags or {})}, environ)


def test_flag_beats_variable_beats_file_beats_default(tmp_path):
    text = "timeout: 1m\ngrace: 1s\nmax_restarts: 1\n"
    options = from_file(tmp_path, text, {"timeout": "3m"}, SUPERVISE_TIMEOUT="2m", SUPERVISE_GRACE="2s")
    assert (options.timeout, options.grace, options.max_restarts, options.dump_after) == (180, 2, 1, 30)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"```yaml\n{CLEAN}```\n".encode(),
        CLEAN.replace(": ", ":\t").encode(),
        CLEAN.replace(": ", ":\xa0").encode(),
        CLEAN.replace('"--', "“--").replace('}"', "}”").encode("cp1252"),
        ("---\nschema: 1\nnotify:\n" + CLEAN).encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert from_file(tmp_path, saved) == from_file(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("timeout: 10:00", ["timeout in", "'10:00'", "90s"]),
        ("timeout: 600", ["'600'", "unit"]),
        ("timout: 5m", ["'timout'", "Did you mean timeout?"]),
        ("max-restarts: -1", ["max-restarts", "'-1'", "whole number"]),
        ("on-hang: off", ["'off'", "stop or report"]),
        ("progress-regex: '('", ["regular expression"]),
        ("grace: 1s\ngrace: 2s", ["twice"]),
        ("resume-arg: {checkpoint}", ["line 1", "quotes"]),
        ("resume-arg: --resume", ["--checkpoint-dir"]),
        ("schema: 2", ["schema", "upgrade"]),
        ("- a\n- b", ["holds no options"]),
        ("a: 'open", ["not YAML"]),
        ("\0\1\2", ["not YAML"]),
        ("#" * (2 << 20), ["over 1 MiB"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_key_the_value_and_the_fix(tmp_path, text, words):
    with pytest.raises(SuperviseError) as caught:
        from_file(tmp_path, text)
    assert caught.value.exit_code == 125
    assert all(word in str(caught.value) for word in words), caught.value


def test_a_bad_webhook_is_not_repeated():
    with pytest.raises(SuperviseError) as caught:
        load_options({}, {"SUPERVISE_NOTIFY": "hooks.example/T0KEN"})
    assert "SUPERVISE_NOTIFY" in str(caught.value) and "T0KEN" not in str(caught.value)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5m", 90), ("2m5s", 125), ("0s", 0)])
def test_durations(text, seconds):
    assert parse_duration(text) == parse_duration(format_duration(seconds)) == seconds


def test_the_examples_load():
    examples = [path for path in ROOT.glob("launch_configs/*.yaml") if "supervise --config" in path.read_text()]
    assert len(examples) >= 3
    for path in examples:
        assert yaml.safe_load(path.read_text())["schema"] == 1
        assert load_options({"config": str(path)}, {}) != Options()


def test_every_option_is_a_field_and_is_documented():
    assert {option.field for option in OPTIONS} == set(Options.__struct_fields__)
    manual = (ROOT / "docs" / "options.md").read_text()
    assert [option.name for option in OPTIONS if f"`--{option.name}" not in manual] == []


@pytest.mark.parametrize("shape", ["? {}\n: v", "timeout: {}", "{}", "<<: {}"])
def test_aliases_are_never_unfolded(tmp_path, shape):
    levels = [f"&a{n} [{','.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    (tmp_path / "c.yaml").write_text(shape.format(f"[&a0 [x], {', '.join(levels)}]"))
    with pytest.raises(SuperviseError, match="a list or a mapping|holds no options"):
        load_options({"config": str(tmp_path / "c.yaml")}, {})
