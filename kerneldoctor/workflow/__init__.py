"""The steps that commands share: look, plan, carry out, choose inside an app."""
