"""The parts of `foreknow train`: its options, and the stages that each kind goes through."""
