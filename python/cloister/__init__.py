"""Machine learning on machines that nobody trusts."""

from cloister._boxes import Box
from cloister._errors import (
    AttestationError,
    BudgetError,
    Error,
    InputError,
    IntegrityError,
    NetworkError,
    SimulationWarning,
)
from cloister._local import Model, seal
from cloister._metadata import Metadata, TensorInfo
from cloister._native import VERSION
from cloister._service import Service, connect

__version__: str = VERSION

__all__ = [
    "AttestationError",
    "Box",
    "BudgetError",
    "Error",
    "InputError",
    "IntegrityError",
    "Metadata",
    "Model",
    "NetworkError",
    "Service",
    "SimulationWarning",
    "TensorInfo",
    "connect",
    "seal",
]
