# The power of its score by which a box is weighted.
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
    grid: {weight_power: [1, 3, 8]}
  - use: mixnms
    name: fitted
    fit: all
    grid: {weight_power: [1, 3, 8]}
