"""Counts the objects that cross a video's middle, from left to right and back.

pip install supervision trackers
python examples/count_crossings.py MODEL VIDEO
"""

import sys

import supervision as sv
from trackers import ByteTrackTracker

import fsaf

model, video = sys.argv[1:]
about = sv.VideoInfo.from_video_path(video)
predictor = fsaf.Predictor(model, threshold=0.1)  # Weak detections keep a track alive.
sure = predictor.display_threshold  # Only those above this start one.
tracker = ByteTrackTracker(
    frame_rate=about.fps, track_activation_threshold=sure, high_conf_det_threshold=sure
)
line = sv.LineZone(sv.Point(about.width / 2, 0), sv.Point(about.width / 2, about.height))

for instances in predictor.stream(sv.get_video_frames_generator(video)):
    tracked = tracker.update(sv.Detections.from_detectron2({"instances": instances}))
    line.trigger(tracked[tracked.tracker_id >= 0])

print(f"{line.in_count} to the right, {line.out_count} to the left")
