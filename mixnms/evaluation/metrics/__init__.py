"""Accuracy metrics of detections."""
