"""Files, archives, tables, images, the console and secrets. Nothing here knows of HarmBench."""
