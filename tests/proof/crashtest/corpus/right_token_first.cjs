// Asks for a token by POST, which is no effect, and then refunds under a stable key.
const { send } = require("./shop.cjs");

send("/oauth/token", {}).then(() => send("/refunds", { order: "order-7" }, { key: "refund-order-7" }));
