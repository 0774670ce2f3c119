"""Machine learning on machines that nobody trusts."""

from cloister import aio, functions, jobs
from cloister._answers import Answer
from cloister._boxes import Box
from cloister._deploy import Deployment, deploy
from cloister._dev import Dev, dev
from cloister._errors import (
    AttestationError,
    BudgetError,
    Error,
    InputError,
    IntegrityError,
    NetworkError,
    OverloadedError,
    ProgramError,
    SimulationWarning,
)
from cloister._generation import GenerationOptions, Token, Usage
from cloister._local import Model, seal, unseal
from cloister._metadata import Metadata, TensorInfo
from cloister._native import VERSION
from cloister._receipts import Receipt, check_receipt
from cloister._service import Service, connect
from cloister._texts import Class, Entity, Ranked
from cloister._training import Score, Step, Trained, seal_data, train

__version__: str = VERSION

__all__ = [
    "Answer",
    "AttestationError",
    "Box",
    "BudgetError",
    "Class",
    "Deployment",
    "Dev",
    "Entity",
    "Error",
    "GenerationOptions",
    "InputError",
    "IntegrityError",
    "Metadata",
    "Model",
    "NetworkError",
    "OverloadedError",
    "ProgramError",
    "Ranked",
    "Receipt",
    "Score",
    "Service",
    "SimulationWarning",
    "Step",
    "TensorInfo",
    "Token",
    "Trained",
    "Usage",
    "aio",
    "check_receipt",
    "connect",
    "deploy",
    "dev",
    "functions",
    "jobs",
    "seal",
    "seal_data",
    "train",
    "unseal",
]
