# Images as 2x2 tiles and the frame, and mosaics as 30 tiles and the frame. Needs the sahi extra.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  tiles and frame: $MIXNMS_DATA/coco/candidates/yolox_nano_tiled.npz
  tiles alone: {files: $MIXNMS_DATA/coco/candidates/yolox_nano_tiled.npz, windows: tiles}
  frame alone: {files: $MIXNMS_DATA/coco/candidates/yolox_nano_tiled.npz, windows: frame}
  mosaics:
    files: $MIXNMS_DATA/scenes/mosaics.npz
    annotations: $MIXNMS_DATA/scenes/mosaics.json
    max_detections: 2000
fit_detectors:  # what the default scorer was fitted on
  yolox_nano (raw): $MIXNMS_DATA/coco/candidates/yolox_nano.npz
  yolov8n (raw): $MIXNMS_DATA/coco/candidates/yolov8n.npz
  yolov5n (raw): $MIXNMS_DATA/coco/candidates/yolov5n.npz
  picodet_s (raw): $MIXNMS_DATA/coco/candidates/picodet_s.npz
  yolov8m (raw): $MIXNMS_DATA/coco/candidates/yolov8m.npz
  ssd_mobilenet_v2 (raw): $MIXNMS_DATA/coco/candidates/ssd_mobilenet_v2.npz
  detr_r50 (raw): $MIXNMS_DATA/coco/candidates/detr_r50.npz
  workers (raw):
    files: $MIXNMS_DATA/scenes/workers.npz
    annotations: $MIXNMS_DATA/scenes/workers.json
folds: 4  # the default scorer has seen these images, so it is fitted anew without each fold
methods:
  - use: nms
  - use: sahi
  - use: mixnms
    name: mixnms, borders ignored
    fit: all
    options: {use_tiles: false}
  - use: mixnms
    fit: all
