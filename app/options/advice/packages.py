"""Turns a failed import of an optional package, such as a logger's, into one line with the command that installs it."""

import re
import shlex

from omni.modules.errors import OmniError, first_line

# Where the name to install is not the name to import.
_DISTRIBUTIONS = {
    "comet_ml": "comet-ml",
    "cv2": "opencv-python",
    "PIL": "pillow",
    "pynvml": "nvidia-ml-py",
    "sklearn": "scikit-learn",
    "torch_xla": "torch-xla",
    "transformer_engine": "transformer-engine",
}
# As Python and Lightning name a package that they miss. Lightning's requirements come with the least version.
_MISSING = (
    r"Requirement '([^']+)' not met",
    r"No module named '(\w+)'",
    r"Module not found: '(\w+)'",
    r"pip install (?:-U )?['\"]?([\w-]+(?:[<>=][\w<>=,.]*\w)?)",
)


def missing_package(user: str, complaint: str) -> OmniError | None:
    """The error for `user`, a class or an option, if the complaint is of a package that is not installed."""
    found = next(filter(None, (re.search(pattern, complaint) for pattern in _MISSING)), None)
    if found is None:
        return None
    name = found[1]
    distribution = _DISTRIBUTIONS.get(name, name)
    command = f"pip install {shlex.quote(distribution)}"
    own = " If that is a file of yours, add its folder to PYTHONPATH." if "No module named" in found[0] else ""
    return OmniError(f"{user} needs `{re.split('[<>=]', name)[0]}`, which is not installed: `{command}`.{own}")


def failed_import(user: str, error: ImportError) -> OmniError:
    """The error for `user`, a class or an option, whose package has raised this."""
    return missing_package(user, str(error)) or OmniError(f"{user} cannot be used: {first_line(error)}")
