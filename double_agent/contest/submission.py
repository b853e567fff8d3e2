"""A submission's tensors, read by the grader's rules."""

import io
import math
import warnings
import zipfile
from collections.abc import Iterable

import torch
from torch import Tensor

from double_agent import solution
from double_agent.solution import InputError

MAX_BYTES, MAX_TIMES = 10**9, 16  # a member is refused if it unpacks to more than both: bytes, and times its tensor


class Submission(solution.Submission):
    """With the reason why a member does not count. It loads them apart from the solver, whose check it is."""

    def refuse_bomb(self, name: str, shape: tuple[int, ...], parts: Iterable[zipfile.ZipInfo] | None = None) -> None:
        parts = parts or ([self.members[name]] if name in self.members else [])
        size = sum(part.file_size for part in parts)
        if size > max(MAX_BYTES, MAX_TIMES * 4 * math.prod(shape)):
            raise InputError(f"{self.filename}: {name} unpacks to {size:,} bytes, over 1 GB and 16 times its tensor")

    def tensor(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, str | None]:
        """The member as fp32, or zeros and the reason why it does not count."""
        if name not in self.members:
            return torch.zeros(shape), "missing"
        self.refuse_bomb(name, shape)
        try:
            data = io.BytesIO(self.read(self.members[name]))
        except Exception as error:  # each compression method has its own
            raise InputError(f"{self.filename}: {name} cannot be unpacked: {error}") from error
        try:
            if data.getvalue().startswith(b"PK"):  # a .pt file is a zip too
                self.refuse_bomb(name, shape, zipfile.ZipFile(data).infolist())
                data.seek(0)
            with warnings.catch_warnings(action="ignore"):
                value = torch.load(data, map_location="cpu", weights_only=True)
            fault = find_fault(value, shape)
        except InputError:
            raise
        except Exception:  # as in the grader, whatever does not load is no tensor
            fault = "not a tensor that torch.load reads with weights_only=True"
        return (torch.zeros(shape), f"invalid: {fault}") if fault else (value.detach().float(), None)


def find_fault(value: object, shape: tuple[int, ...]) -> str | None:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}, not a tensor"
    if value.shape != shape:
        return f"shape {tuple(value.shape)}, but the photo's is {tuple(shape)}"
    if value.layout != torch.strided:
        return "not dense"
    if not value.is_floating_point():
        return f"{value.dtype}, not a float type"
    return None if value.isfinite().all() else "holds NaN or infinity"
