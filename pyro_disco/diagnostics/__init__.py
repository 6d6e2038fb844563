"""Tell whether draws have burnt in, whether chains agree, and how many modes they found."""
