"""Distinguishes organs from lesions. An organ's connected components are fragments, so counting them is meaningless."""

import re
from collections.abc import Sequence

from nnunetv2_mamba.evaluation.metrics import CaseScore

MIN_ORGAN_VOLUME_CM3 = 250  # in every reference; a dataset of lesions has at least one smaller case

_ANATOMICAL_WORD = re.compile(
    """(
    organ | liver | spleen | pancreas | kidney | gall | gallbladder | bladder | stomach | o?esophagus | duodenum
    | colon | bowel | rectum | adrenal | gland | prostate | uterus | thyroid | lung | lobe | trachea | airway | heart
    | myocardium | atrium | ventricle | aorta | artery | vein | vena | cava | ivc | vessel | brain | brainstem
    | cerebellum | hippocampus | thalamus | matter | csf | cord | bone | skull | rib | vertebrae? | femur | muscle
    | anterior | posterior | parenchyma | zone
    )s?""",
    re.VERBOSE,
)
_MODIFIER = re.compile(
    "left|right|l|r|superior|inferior|upper|middle|lower|small|whole|hepatic|portal|spinal|urinary|white|gr[ae]y"
    "|peripheral|transition"
)
_LESION_STEM = re.compile("l[eéäa]e?sion|tumo|cancer|oma\\b|metasta|mass|nodul|cyst|edema|infarct|stroke|effusion")


def is_organ(label: str, scores: Sequence[CaseScore]) -> bool:
    """Apply `is_organ_label` to a label's score in each case."""
    return is_organ_label(label, min(score.reference_cm3 for score in scores))


def is_organ_label(label: str, min_reference_cm3: float) -> bool:
    """Classify a label by its name and its references, never by the predictions.

    Args:
        label: The label's name.
        min_reference_cm3: Its smallest volume in any reference.

    Returns:
        True if every word of the name is anatomical ("left_kidney", but not "kidney_cyst"), or if the name does not
        denote a lesion and every reference has at least `MIN_ORGAN_VOLUME_CM3` of the label.
    """
    if is_organ_name(label):
        return True
    is_large = min_reference_cm3 >= MIN_ORGAN_VOLUME_CM3
    return is_large and not _LESION_STEM.search(" ".join(_split_words(label)))


def is_organ_name(label: str) -> bool:
    """Test whether every word of a label's name is anatomical."""
    nouns = [word for word in _split_words(label) if not _MODIFIER.fullmatch(word)]
    return bool(nouns) and all(map(_ANATOMICAL_WORD.fullmatch, nouns))


def _split_words(label: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", label).lower())
