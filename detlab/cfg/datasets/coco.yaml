# COCO 2017, by the COCO Consortium. The annotations are CC BY 4.0, and each image has its own Flickr licence.
train: annotations/instances_train2017.json
val: annotations/instances_val2017.json

archives:  # about 20 GB
  - url: http://images.cocodataset.org/annotations/annotations_trainval2017.zip
    checksum: md5:f4bbac642086de4f52a3fdda2de5fa2c
  - url: http://images.cocodataset.org/zips/val2017.zip
    checksum: md5:442b8da7639aecaf257c1dceb8ba8c80
  - url: http://images.cocodataset.org/zips/train2017.zip
    checksum: md5:cced6f7f71b7629ddf16f17bbcfab6b2
