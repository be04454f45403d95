"""The compiled core, which drives OpenAI's engine, and its Python handle."""
