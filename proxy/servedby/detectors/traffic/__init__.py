"""The detectors that read windows of traffic. All of them raise tickets: what a reply says is never proof."""
