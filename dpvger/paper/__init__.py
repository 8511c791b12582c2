"""The experiment of "Differentially Private Continual Learning": single-head Split MNIST."""
