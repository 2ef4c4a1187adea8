"""Times the linker on generated tracks in 50 cameras whose clocks are up to 5 minutes apart.

python -m benchmarks.video.linking_scale [--tracks 100000]
"""

import argparse
import resource
import time

import numpy as np
from sklearn.metrics import adjusted_rand_score

from benchmarks.video.generated_sites import SiteSettings, generate_site
from cefl_jax.linking import link_tracks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tracks", type=int, default=100_000)
    track_count = parser.parse_args().tracks
    settings = SiteSettings(
        person_count=track_count // 4,
        square_count=25,
        squares_per_person=2,
        duration=track_count / 25,  # A camera sees a new track every 2 seconds.
        max_clock_offset=300,
        track_noise=0.4,
        embedding_dim=512,
    )
    site = generate_site(settings, np.random.default_rng(0))
    start = time.process_time()
    result = link_tracks(site.table)
    print(f"{len(site.table):,} tracks in {time.process_time() - start:.0f} CPU seconds")
    print(f"Peak memory, input included: {resource.getrusage(0).ru_maxrss / 2**20:.1f} GB")
    print(f"Adjusted Rand index: {adjusted_rand_score(site.people, result.identities):.3f}")
    print(f"{len(result.calibration.overlaps)} overlaps, of 25 true ones")
    print(f"{len(result.calibration.transits)} transit relations, of 125 true ones")


if __name__ == "__main__":
    main()
