"""A small runner for Llama, Mistral, Qwen2 and Qwen3 models, built on the ops alone."""

from tegula.llm.model import Generation, Model, load

__all__ = ["Generation", "Model", "load"]
