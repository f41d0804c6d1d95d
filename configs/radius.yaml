# The radius, given as the IoU that it stands for. null is the default, 0.74.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolox_nano: $MIXNMS_DATA/coco/candidates/yolox_nano.npz
  yolov8n: $MIXNMS_DATA/coco/candidates/yolov8n.npz
  yolov5n: $MIXNMS_DATA/coco/candidates/yolov5n.npz
  picodet_s: $MIXNMS_DATA/coco/candidates/picodet_s.npz
folds: 2  # the default scorer has seen these images, so it is fitted anew without each fold
methods:
  - use: nms
  - use: mixnms
    name: leader's score
    options: {scorer: leader}
    grid: {iou_threshold: [0.6, null, 0.85]}
  - use: mixnms
    name: fitted
    fit: all
    grid: {iou_threshold: [0.6, null, 0.85]}
