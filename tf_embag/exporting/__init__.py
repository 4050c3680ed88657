"""Exports for serving: SavedModels, LiteRT files and ONNX files."""
