"""Linear and paged attention in C++, as an OpenVINO extension, and the graph that is made of them."""
