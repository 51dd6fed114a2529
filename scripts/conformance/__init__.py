"""Long checks of answers, against ONNX's own cases and against ONNX Runtime."""
