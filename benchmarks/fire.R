# CPU seconds of spatstat's g(r) for each thinning of a stem map. Called by fire.py.
suppressMessages(library(spatstat))
arguments <- commandArgs(TRUE)
directory <- arguments[1]; correction <- arguments[2]; bw <- as.numeric(arguments[3])
stems <- read.csv(file.path(directory, "thinnings.csv"))
stand <- ppp(stems$x, stems$y, c(0, 800), c(0, 320), checkdup = FALSE)
thinnings <- lapply(stems[-(1:2)], function(survivors) stand[survivors == 1])
r <- seq(0, 10, length.out = 513)
compute_curves <- function() sapply(thinnings, function(X) pcf(X, r = r, bw = bw, correction = correction)[[3]])

default_s <- sum(system.time(g <- compute_curves())[1:2])
write.csv(g[-1, ], file.path(directory, "g.csv"), row.names = FALSE)
# This version spends most of its time deparsing the data for labels. The profile measures that fraction.
Rprof(profile_path <- file.path(directory, "profile"), interval = 0.005)
invisible(compute_curves())
Rprof(NULL)
stacks <- readLines(profile_path)[-1]
# Its fastest method is a different estimator: the slope of a spline through K.
compute_pcf_from_k <- function(X) pcf(Kest(X, r = r, correction = correction, nlarge = Inf))
spline_s <- sum(system.time(lapply(thinnings, compute_pcf_from_k))[1:2])
cat(default_s, default_s * mean(!grepl("deparse", stacks)), spline_s, "\n")
