"""A box's level, its number of samples, and whether a sample lies on the map all change at once."""

JUMPS = dict.fromkeys(
    (
        "roi_align",
        "roi_align_rotated",
        "pyramid_roi_align",
        "pyramid_roi_align_rotated",
        "deform_roi_pool",
    ),
    "boxes",
)
