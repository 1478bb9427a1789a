"""Pure: from an Environment and the wheels on offer to a Plan, with a reason for each wheel turned down."""
