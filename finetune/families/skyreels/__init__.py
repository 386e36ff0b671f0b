"""SkyReels-V2."""
