"""Edit a model layer by layer, without example inputs."""

from fxfusion.editor.model_editor import ModelEditor
from fxfusion.editor.program import EditorNode

__all__ = ["EditorNode", "ModelEditor"]
