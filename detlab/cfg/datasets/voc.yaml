# Pascal VOC in its usual "07+12" form: learn from both years' trainval, and score on the 2007 test set.
train:
  - VOCdevkit/VOC2007/ImageSets/Main/trainval.txt
  - VOCdevkit/VOC2012/ImageSets/Main/trainval.txt
val: VOCdevkit/VOC2007/ImageSets/Main/test.txt

archives:
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar
    checksum: md5:c52e279531787c972589f7e41ab4ae64
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar
    checksum: md5:b6e924de25625d8de591ea690078ad9f
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar
    checksum: md5:6cd6e144f989b92b3379bac3b3de84fd
