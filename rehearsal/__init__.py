"""A rehearsal of the GPU profiles, from the download to the verdict, with miniature models on real vLLM servers."""
