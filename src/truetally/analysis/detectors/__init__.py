"""The guard's detectors. A new one is a file, and a row below; `detector.py` has the protocol."""

from truetally.analysis.detectors.accumulation import ClearedGradient, UnaveragedLoss
from truetally.analysis.detectors.batch_first import BatchFirst
from truetally.analysis.detectors.broadcast_loss import BroadcastLoss
from truetally.analysis.detectors.data_replay import DataReplay
from truetally.analysis.detectors.dead_units import DeadUnits
from truetally.analysis.detectors.decayed_rows import DecayedRows
from truetally.analysis.detectors.detector import Detector
from truetally.analysis.detectors.double_shift import DoubleShift
from truetally.analysis.detectors.double_softmax import DoubleSoftmax
from truetally.analysis.detectors.dropout_in_eval import DropoutInEval
from truetally.analysis.detectors.duplicate_batches import DuplicateBatches
from truetally.analysis.detectors.eval_mode import EvalMode
from truetally.analysis.detectors.idle_scheduler import IdleScheduler
from truetally.analysis.detectors.leaked_rows import LeakedRows
from truetally.analysis.detectors.lost_update import LostUpdate
from truetally.analysis.detectors.masked_eos import MaskedEos
from truetally.analysis.detectors.no_gradient import NoGradient
from truetally.analysis.detectors.no_labels import NoLabels
from truetally.analysis.detectors.no_step import NoStep
from truetally.analysis.detectors.nonfinite import NonFinite
from truetally.analysis.detectors.not_optimized import NotOptimized
from truetally.analysis.detectors.nothing_loaded import NothingLoaded
from truetally.analysis.detectors.padding_in_loss import PaddingInLoss
from truetally.analysis.detectors.partial_eval_mode import PartialEvalMode
from truetally.analysis.detectors.raw_inputs import RawInputs
from truetally.analysis.detectors.replica_drift import ReplicaDrift
from truetally.analysis.detectors.resume_reset import ResumeReset
from truetally.analysis.detectors.same_batch import SameBatch
from truetally.analysis.detectors.same_order import SameOrder
from truetally.analysis.detectors.scaled_clipping import ScaledClipping
from truetally.analysis.detectors.stale_gradient import StaleGradient
from truetally.analysis.detectors.stale_rollout import StaleRollout
from truetally.analysis.detectors.train_mode import TrainMode
from truetally.analysis.detectors.unregistered_layer import UnregisteredLayer
from truetally.analysis.detectors.visible_target import FutureLeak, UnshiftedLabels

DETECTORS: tuple[type[Detector], ...] = (
    NonFinite,
    ReplicaDrift,
    NotOptimized,
    NoGradient,
    LostUpdate,
    StaleGradient,
    SameBatch,
    DataReplay,
    ResumeReset,
    EvalMode,
    NoLabels,
    StaleRollout,
    DoubleSoftmax,
    BroadcastLoss,
    DoubleShift,
    UnshiftedLabels,
    FutureLeak,
    MaskedEos,
    PaddingInLoss,
    BatchFirst,
    TrainMode,
    PartialEvalMode,
    DropoutInEval,
    SameOrder,
    LeakedRows,
    DuplicateBatches,
    RawInputs,
    UnregisteredLayer,
    NothingLoaded,
    DeadUnits,
    NoStep,
    IdleScheduler,
    ScaledClipping,
    ClearedGradient,
    UnaveragedLoss,
    DecayedRows,
)
KINDS = tuple(detector.kind for detector in DETECTORS)
