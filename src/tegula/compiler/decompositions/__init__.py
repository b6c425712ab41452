"""Elementwise ops that hardware lacks, written once in terms of simpler ones. Back ends expand them."""
