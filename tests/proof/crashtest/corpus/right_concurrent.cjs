// Two refunds at once, in any order, each under its own key.
const { send } = require("./shop.cjs");

Promise.all(["order-7", "order-8"].map((order) => send("/refunds", { order }, { key: order })));
