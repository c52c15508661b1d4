"""From detections to the COCO figures."""
