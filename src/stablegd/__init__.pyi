"""The public names. `__init__.py` reads this list, and so do type checkers."""

from .apps.analyse.analysis import Analysis as Analysis
from .apps.analyse.dataset import AnalysedData as AnalysedData
from .apps.analyse.pipeline import analyse as analyse
from .apps.analyse.runs import AnalysedRun as AnalysedRun
from .apps.fit.assessment import Assessment as Assessment, assess as assess
from .apps.studies.study import StudyResult as StudyResult, study as study
from .apps.studies.teacher import Teacher as Teacher
from .backends.pytorch.entry import from_torch as from_torch
from .backends.pytorch.model import TorchModel as TorchModel
from .base.errors import (
    CheckpointWarning as CheckpointWarning,
    ConvergenceWarning as ConvergenceWarning,
    DataWarning as DataWarning,
    DivergenceError as DivergenceError,
    DuplicateRowsWarning as DuplicateRowsWarning,
    ExtrapolationWarning as ExtrapolationWarning,
    InputError as InputError,
    MeasurementWarning as MeasurementWarning,
    Notice as Notice,
    StepSizeWarning as StepSizeWarning,
    TooLargeError as TooLargeError,
)
from .estimators.classifier import StableClassifier as StableClassifier
from .estimators.encoding.encoder import Encoded as Encoded
from .estimators.model_file import load_model as load_model, save_model as save_model
from .estimators.regressor import StableRegressor as StableRegressor
from .heldout.comparison import Comparison as Comparison
from .heldout.cross_fit import cross_fit as cross_fit
from .heldout.folds import Folds as Folds
from .heldout.result import HeldOut as HeldOut
from .heldout.schemes import (
    KFold as KFold,
    LeaveGroupOut as LeaveGroupOut,
    LeaveOneOut as LeaveOneOut,
    ReplaceOne as ReplaceOne,
)
from .heldout.score import Score as Score
from .models.linear import LinearModel as LinearModel
from .models.losses import LogCosh as LogCosh, PseudoHuber as PseudoHuber
from .models.protocol import Model as Model
from .models.three_layer import ThreeLayerNet as ThreeLayerNet
from .models.two_layer import TwoLayerNet as TwoLayerNet
from .monitor.callbacks import (
    huggingface_callback as huggingface_callback,
    lightning_callback as lightning_callback,
)
from .monitor.monitor import Monitor as Monitor
from .optim.algorithm import Algorithm as Algorithm
from .optim.optimizers import Optimizer as Optimizer
from .runs.run import Interrupted as Interrupted, Run as Run, load_run as load_run
from .runs.train import train as train
from .spectrum.hessian import Curvature as Curvature, curvature as curvature
from .spectrum.limit import LimitKernel as LimitKernel, limit_kernel as limit_kernel
from .spectrum.tangent import tangent_kernel as tangent_kernel
from .stability.along_run import curvature_along as curvature_along
from .stability.estimate import (
    Audit as Audit,
    LeaveOneOutEstimate as LeaveOneOutEstimate,
    estimate_leave_one_out as estimate_leave_one_out,
)
from .stability.influence import Influence as Influence, influence as influence
from .tables.reading import read_table as read_table
from .theory.bound import Bound as Bound, Hypothesis as Hypothesis
from .theory.certificate import Certificate as Certificate, certify as certify
from .theory.checking import (
    CheckResult as CheckResult,
    Counterexample as Counterexample,
    Statement as Statement,
)
from .theory.declared import Constants as Constants
from .theory.error_bound import error_bound as error_bound
from .theory.evaluate import bounds as bounds
from .theory.shallow.conditions import Plan as Plan
from .theory.shallow.linearisation import (
    Interpolant as Interpolant,
    Linearisation as Linearisation,
    interpolant as interpolant,
    linearise as linearise,
)
from .theory.shallow.oracle import Oracle as Oracle, oracle as oracle
from .theory.verify import Verification as Verification, verify as verify
from .theory.weak.bounds import bounds_from_constants as bounds_from_constants
from .theory.weak.complexity import (
    Bracket as Bracket,
    Complexity as Complexity,
    complexity as complexity,
)
from .theory.weak.decomposition import (
    ErrorDecomposition as ErrorDecomposition,
    decompose_error as decompose_error,
)

__version__: str
