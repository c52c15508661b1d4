# Every registered activation that needs no argument, plug-ins included. SiLU is the baseline.
title: Every registered activation
acts: all
seeds: 5
