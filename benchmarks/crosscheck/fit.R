# Fit each case of the JSON file in the first argument, and write the results to the second.
suppressMessages(for (name in c("jsonlite", "splines", "MASS", "lme4", "mgcv", "survival")) {
  library(name, character.only = TRUE)
})

families <- list(
  gaussian = gaussian(), bernoulli = binomial(), binomial = binomial(), poisson = poisson(),
  gamma = Gamma("log")
)

fit <- function(case) {
  data <- read.csv(case$path, stringsAsFactors = TRUE)
  formula <- as.formula(case$formula)
  family <- families[[case$family]]
  if (!is.null(case$options$link)) family <- get(family$family)(case$options$link)
  model <- switch(case$fitter,
    lm = lm(formula, data),
    glm = glm(formula, family, data),
    glm.nb = glm.nb(formula, data),
    lmer = lmer(formula, data, control = lmerControl("bobyqa")),
    glmer = glmer(formula, data, family, control = glmerControl("bobyqa")),
    gam = gam(formula, family, data, method = "REML"),
    survreg = survreg(formula, data, dist = case$family, x = TRUE),
    coxph = coxph(formula, data, x = TRUE)
  )
  if (case$fitter == "gam") {
    curve <- predict(model, se.fit = TRUE)
    return(list(x = model.matrix(model), estimates = c(curve$fit), errors = c(curve$se.fit)))
  }
  if (case$fitter == "coxph") {  # The partial likelihood says nothing of an intercept.
    errors <- c(1e9, sqrt(diag(vcov(model))))
    return(list(x = cbind(1, model$x), estimates = c(0, coef(model)), errors = errors))
  }
  is_mixed <- inherits(model, "merMod")
  estimates <- if (is_mixed) fixef(model) else coef(model)
  errors <- sqrt(diag(as.matrix(vcov(model))))[seq_along(estimates)]
  found <- list(x = model.matrix(model), estimates = I(estimates), errors = I(errors))
  if (is_mixed) {
    found$z <- as.matrix(Matrix::summary(getME(model, "Z")))  # Rows, columns and values.
    found$scales <- I(unlist(lapply(VarCorr(model), attr, "stddev")))
  }
  found
}

paths <- commandArgs(TRUE)
write_json(lapply(read_json(paths[1]), fit), paths[2], digits = I(17))
