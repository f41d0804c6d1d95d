# The hard reduction against the soft one, which runs on the Torch backend.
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
    fit: all
    grid: {temperature: [null, 0.1]}
