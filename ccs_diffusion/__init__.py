"""Remove, add and replace styles and objects in text-to-image diffusion models, without retraining them."""

lazy from ccs_diffusion.batches.run import redraw, run_batch
lazy from ccs_diffusion.concept import Concept, Edit
lazy from ccs_diffusion.diagnostics import overlap
lazy from ccs_diffusion.diffusion.pipeline import CCSPipeline
lazy from ccs_diffusion.evaluation.clip import ClipScorer
lazy from ccs_diffusion.evaluation.evaluate import evaluate
lazy from ccs_diffusion.language.evaluation import evaluate_text
lazy from ccs_diffusion.language.model import CCSLanguageModel
lazy from ccs_diffusion.prompt_files import Prompt, read_concepts, read_pairs, read_prompts
lazy from ccs_diffusion.question_files import read_questions

__all__ = [
    "CCSLanguageModel", "CCSPipeline", "ClipScorer", "Concept", "Edit", "Prompt", "evaluate", "evaluate_text",
    "overlap", "read_concepts", "read_pairs", "read_prompts", "read_questions", "redraw", "run_batch",
]  # fmt: skip
