"""The plain values in a pickle, read from its opcodes. Nothing is imported, built or called."""

import contextlib
import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

MAX_OPCODES = 3_000_000  # about 90,000 tensors

_LITERALS = frozenset(
    op.name for op in pickletools.opcodes if op.arg and not op.stack_before and len(op.stack_after) == 1
) - {"GET", "BINGET", "LONG_BINGET", "PERSID", "EXT1", "EXT2", "EXT4"}
_CODE = frozenset(("GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID", "DUP"))
_NOT_PLAIN = _CODE | {"LONG", "LONG4"}  # numbers of any length
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


@dataclass
class Outline:
    """Every object shows as the dict of its items and attributes; a list or a tuple shows as a list."""

    value: Any = None
    states: list[dict[Any, Any]] = field(default_factory=list)  # the attributes of each object, at any depth
    storages: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # torch's, by key: class and length

    @property
    def top(self) -> dict[Any, Any]:
        return self.value if isinstance(self.value, dict) else {}


class TooLarge(Exception):
    """The pickle is past the limit, and nothing is known against it."""


def outline(data: bytes | BinaryIO, plain: bool = False) -> Outline:
    """Raises ValueError if the pickle is cut short or malformed.

    With `plain` it must be data alone that is safe to walk, and may be of any length.
    """
    try:
        return _follow(data, plain)
    except (IndexError, KeyError, TypeError, AttributeError, OverflowError, MemoryError) as error:
        raise ValueError("malformed pickle") from error


def _follow(data: bytes | BinaryIO, plain: bool) -> Outline:
    found = Outline()
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for count, (op, argument, _) in enumerate(pickletools.genops(data)):
        name = op.name
        if plain and name in _NOT_PLAIN:
            raise ValueError(f"it holds more than plain data ({name})")
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            # A container used twice could unfold to any size; torch repeats only strings and frames.
            if plain and not _is_flat(memo[argument]):
                raise ValueError("it nests shared containers")
            stack.append(memo[argument])
        elif name == "MARK":
            below.append(stack)
            stack = []
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        else:
            taken, operands = len(op.stack_before), []
            if pickletools.markobject in op.stack_before:
                taken, operands, stack = op.stack_before.index(pickletools.markobject), stack, below.pop()
            operands = [stack.pop() for _ in range(taken)][::-1] + operands
            result = _apply(name, operands, found)
            stack.extend(result for _ in op.stack_after)
        if count > MAX_OPCODES and not plain:
            raise TooLarge
    return found


def _apply(name: str, operands: list[Any], found: Outline) -> Any:
    if "TUPLE" in name or name in ("EMPTY_LIST", "LIST"):
        return operands
    if name in ("SETITEM", "SETITEMS"):
        target = operands[0]
        for key, value in zip(operands[1::2], operands[2::2], strict=True):
            if isinstance(key, str | int) and isinstance(target, dict):
                target[key] = value
        return target
    if name == "STACK_GLOBAL":
        return " ".join(map(str, operands))
    if name == "BUILD":
        target, state = operands
        if isinstance(state, dict):
            found.states.append(state)
            if isinstance(target, dict) and not target:
                target.update(state)
        return target
    if name in ("APPEND", "APPENDS", "ADDITEMS", "DUP"):
        with contextlib.suppress(AttributeError):
            operands[0].extend(operands[1:])
        return operands[0]
    if name == "BINPERSID" and isinstance(identity := operands[0], list) and identity[:1] == ["storage"]:
        found.storages[str(identity[2])] = identity[1], identity[4]
    if name == "STOP":
        found.value = operands[0]
    return {}


def _is_flat(item: Any) -> bool:
    if not isinstance(item, list | tuple | dict):
        return True
    parts = item.values() if isinstance(item, dict) else item
    return len(item) <= 64 and not any(isinstance(part, list | tuple | dict) for part in parts)


def whole_number(value: object) -> int | None:
    """A count that is safe to use: files may hold anything."""
    return value if isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 10**15 else None
