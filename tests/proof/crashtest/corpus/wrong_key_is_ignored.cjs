// Sends a key everywhere, but the mail provider has none.
const { send } = require("./shop.cjs");

send("/refunds", { order: "order-7" }, { key: "r-7" }).then(() => send("/mail", { order: "order-7" }, { key: "m-7" }));
