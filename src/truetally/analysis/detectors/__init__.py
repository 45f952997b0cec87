"""The guard's detectors. A new one is a file, and a row below; `detector.py` has the protocol."""

from truetally.analysis.detectors.data_replay import DataReplay
from truetally.analysis.detectors.detector import Detector
from truetally.analysis.detectors.eval_mode import EvalMode
from truetally.analysis.detectors.lost_update import LostUpdate
from truetally.analysis.detectors.no_gradient import NoGradient
from truetally.analysis.detectors.no_labels import NoLabels
from truetally.analysis.detectors.nonfinite import NonFinite
from truetally.analysis.detectors.not_optimized import NotOptimized
from truetally.analysis.detectors.replica_drift import ReplicaDrift
from truetally.analysis.detectors.resume_reset import ResumeReset
from truetally.analysis.detectors.same_batch import SameBatch
from truetally.analysis.detectors.stale_gradient import StaleGradient
from truetally.analysis.detectors.stale_rollout import StaleRollout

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
)
KINDS = tuple(detector.kind for detector in DETECTORS)
