"""How kitlib/plots/land.npz was made: python write_land.py land-110m.json land.npz

The input is Natural Earth's 1:110m land (public domain), as TopoJSON in Mike Bostock's world-atlas 2.0.2.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.path import Path as Outline


def rings(topology):
    """Each coastline as (points, 2) degrees of longitude and latitude."""
    scale, translate = topology["transform"]["scale"], topology["transform"]["translate"]
    arcs = [np.cumsum(arc, axis=0) * scale + translate for arc in topology["arcs"]]
    for polygon in topology["objects"]["land"]["geometries"][0]["arcs"]:
        for indices in polygon:
            ring = np.vstack([arcs[index] if index >= 0 else arcs[~index][::-1] for index in indices])
            ring[:, 0] = np.unwrap(ring[:, 0], period=360)
            if abs(ring[-1, 0] - ring[0, 0]) > 180:  # Antarctica goes round the pole
                ring = np.vstack([ring, [ring[-1, 0], -90], [ring[0, 0], -90], ring[0]])
            # Land that crosses the date line shows at both edges of the map.
            shifted = (ring + [shift, 0] for shift in (-360, 0, 360))
            yield from (copy for copy in shifted if (abs(copy[:, 0]) < 179.99).any())


if __name__ == "__main__":
    found = rings(json.loads(Path(sys.argv[1]).read_text()))
    land = Outline.make_compound_path(*(Outline(ring, closed=True) for ring in found))
    np.savez_compressed(sys.argv[2], vertices=land.vertices.round(2).astype(np.float32), codes=land.codes)
