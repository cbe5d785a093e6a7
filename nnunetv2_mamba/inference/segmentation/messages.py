"""Error messages without the names of input files and directories, which can identify patients."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_mamba.inference.segmentation.inputs import InputCase
from nnunetv2_mamba.inference.segmentation.scratch import ScratchDirectory
from nnunetv2_mamba.utils.errors import InputError

_ABSOLUTE_PATH_START = r"(?:/|[A-Za-z]:\\|\\\\)(?=\S)"
_ESCAPED_PATH = re.compile(r"""\bb(['"]).*\1(?=: the name is not valid UTF-8)""")  # from `require_utf8`


@dataclass(frozen=True)
class ErrorFormatter:
    """Converts exceptions to messages.

    Attributes:
        scratch: Contains the input's extracted zip files.
        keep_names: Whether to keep paths.
    """

    scratch: ScratchDirectory
    keep_names: bool

    def format_error(self, error: Exception, private_roots: Sequence[Path]) -> str:
        """Format an error of the whole run, without the paths at and below `private_roots`."""
        if self.keep_names:
            return self.scratch.restore_paths(_get_text(error))
        roots = {str(path) for root in [*private_roots, self.scratch.path] for path in (root, root.resolve())}
        return _replace_paths(_get_text(error), "|".join(map(re.escape, sorted(roots, key=len, reverse=True))), {})

    def format_case_error(self, error: Exception, case: InputCase) -> str:
        """Format an error of one case, without any absolute path or the file names of its DICOM slices."""
        if self.keep_names:
            return self.scratch.restore_paths(_get_text(error))
        placeholders, file_names = {}, {}
        for index, source in enumerate(case.sources):
            label = "<input>" if case.error or len(case.sources) == 1 else f"<channel {index}>"
            placeholders[str(source if isinstance(source, Path) else source[0].path.parent)] = label
            for header in () if isinstance(source, Path) else source:
                label = "<image>" if header.instance_number is None else f"<image {header.instance_number}>"
                placeholders[str(header.path)] = file_names[header.path.name] = label
        message = _replace_paths(_get_text(error), _ABSOLUTE_PATH_START, placeholders)
        # A name of up to four digits identifies nobody, and equal numbers occur in the text.
        names = [name for name in file_names if name in message and not re.fullmatch(r"\d{1,4}", name)]
        expression = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return (
            re.sub(rf"(?<![\w<])({expression})(?!\w)", lambda match: file_names[match[0]], message)
            if names
            else message
        )


def _get_text(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:  # its own text escapes the path
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _replace_paths(message: str, start_expression: str, placeholders: Mapping[str, str]) -> str:
    """Replace each path that starts with `start_expression` by its placeholder, or else by "<path>"."""
    message, parts, position = _ESCAPED_PATH.sub("<path>", message), [], 0
    expression = re.compile(rf"(?<![^\s'\"(:\[=])(?:{start_expression})")
    while match := expression.search(message, position):
        # Names can contain spaces and punctuation, so only the file system tells where a path ends.
        start, ends = match.start(), range(len(message), match.end(), -1)
        end = next((end for end in ends if os.path.lexists(message[start:end])), match.end())
        if message[end - 1] == os.sep or re.match(r"[^\s:;,)'\"]", message[end : end + 1]):  # it does not exist
            end += len(re.split(r": |; |\n", message[end:], maxsplit=1)[0])
        parts += [message[position:start], placeholders.get(message[start:end], "<path>")]
        position = end
    return "".join([*parts, message[position:]])
